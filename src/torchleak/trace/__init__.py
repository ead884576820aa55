"""What a run leaves behind to be judged. Both the probe and the controller import it."""
