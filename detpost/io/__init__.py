"""Reading and writing files, a module for each kind. Nothing here knows of NMS."""
