"""Decodes DICOM radiographs."""
