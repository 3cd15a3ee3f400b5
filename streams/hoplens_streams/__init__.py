"""The stages, and the Faust app that runs them."""
