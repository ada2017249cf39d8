"""What turns a workflow into a store, and a store into answers."""
