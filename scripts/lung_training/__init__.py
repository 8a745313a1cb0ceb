"""The steps of train_lungs.py."""
