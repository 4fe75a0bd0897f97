"""From bytes to a columnar batch: a scanner for each format finds cells, and one converter reads them."""
