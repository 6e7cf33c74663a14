"""The functions of `records` that `sft` calls."""

from keras_nanochat.data.conversations.records import find_conversation_splits, read_conversations

__all__ = ["find_conversation_splits", "read_conversations"]
