"""The steps of scripts/train_view.py."""
