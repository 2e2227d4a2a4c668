"""Evidence for a question: the classes that it mentions, facts computed from their boxes, and template answers."""
