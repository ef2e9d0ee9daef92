"""The tests. Each folder mirrors a package of shellcamp, but for `product` and `support`."""
