"""Tables of text: file readers, value parsers, key matching and the filter syntax."""
