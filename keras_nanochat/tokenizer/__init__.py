"""The tokenizer, its chat template and the keras-hub preprocessor."""
