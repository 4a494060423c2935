"""One job a file, each built on the trainers."""
