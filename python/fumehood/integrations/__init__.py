"""Adapters for agent frameworks. Each module imports its framework, which the extra of the same name installs."""
