"""What stands behind the pipes. Start with `model`, which the other folders build on."""
