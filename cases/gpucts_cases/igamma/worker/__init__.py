"""Code that runs in the interpreter under test. It may import only torch and the standard library."""
