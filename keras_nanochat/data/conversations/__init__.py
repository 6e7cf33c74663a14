"""Fine-tuning data, from records in any accepted format to batches."""
