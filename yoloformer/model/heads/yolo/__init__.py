"""YOLOv4's anchor-based head, with its anchors, label assignment and loss."""
