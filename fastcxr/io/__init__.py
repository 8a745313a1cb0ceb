"""File access and image decoding."""
