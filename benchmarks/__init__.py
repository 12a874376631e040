"""Side-by-side runs against peers. Run them from the checkout, with `python -m`."""
