"""What stands behind the pipes. Start with `model`, which the other three folders build on."""
