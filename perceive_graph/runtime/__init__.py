"""What training code calls on a batch: masks, attention, decode steps and the key cache."""
