"""The program that runs in a remote sandbox, and does there what fumehood asks over one byte stream."""
