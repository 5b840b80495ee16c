"""torch.igamma and torch.igammac: P(a, x), Q(a, x) and their derivatives in x."""
