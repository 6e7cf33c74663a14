"""Evaluation of a trained model: bits per byte, CORE and the chat tasks."""
