"""All the cases of an elementwise operator, from a short declaration. See docs/adding-an-operator.md."""
