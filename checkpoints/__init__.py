"""All that Tarry keeps on disk: the journal, immutable segments, and the manifest that names them."""
