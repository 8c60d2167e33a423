"""Scoring detections: mAP, precision and recall, kinds of mistakes, and faults in labels."""
