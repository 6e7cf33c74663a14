"""The training loop, the step, the loss and the dispatch of step results."""
