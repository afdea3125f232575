"""Cards, meshes, processes, and how arrays are split over them."""
