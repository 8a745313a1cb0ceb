"""Image feature extractors. Only fitting imports scikit-learn, which takes a second to load."""
