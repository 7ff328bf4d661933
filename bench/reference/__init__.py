"""Problems with exact density ratios, and the peers that are scored on them."""
