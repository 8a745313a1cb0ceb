"""The steps of train_heart.py."""
