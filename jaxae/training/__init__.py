"""The step, the loop around it, and the trainers."""
