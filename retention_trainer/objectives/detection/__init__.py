"""Models that find objects in an image: the DETR family, RT-DETR and YOLOS."""
