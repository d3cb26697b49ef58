"""From a source to tasks: regions, weights, the memory plan and read modes."""
