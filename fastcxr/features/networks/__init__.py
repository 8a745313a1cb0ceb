"""Loading, export and inference of pretrained networks."""
