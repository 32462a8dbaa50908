"""--verify: builds a copy of the tree, without the marks and with them."""
