"""The widest margin by which a plane through the origin keeps points on one side."""

import torch
from torch import Tensor

_RESOLUTION = 1e-9


def _nearest_in_hull(points: Tensor) -> Tensor:
    """The point of the convex hull that is nearest the origin, by Wolfe's algorithm (1976)."""
    corners, weights = points[:1], points.new_ones(1)
    nearest = corners[0]
    while True:
        products = points @ nearest
        if products.min() >= (1 - _RESOLUTION) * nearest.dot(nearest):
            return nearest
        corners = torch.cat([corners, points[products.argmin()][None]])
        weights = torch.cat([weights, weights.new_zeros(1)])
        while True:
            rest = torch.linalg.lstsq((corners[1:] - corners[0]).T, -corners[0][:, None], driver="gelsd").solution[:, 0]
            affine = torch.cat([1 - rest.sum(0, keepdim=True), rest])
            if (affine > 0).all():
                break
            # Walk toward the affine minimum until a corner's weight reaches zero, and drop that corner.
            distance, corner = torch.where(affine > 0, 2, weights / (weights - affine)).nan_to_num(0).min(0)
            kept = torch.arange(len(corners)) != corner
            corners, weights = corners[kept], torch.lerp(weights, affine, distance)[kept]
        weights, nearer = affine, affine @ corners
        if nearer.norm() >= nearest.norm():
            return nearest
        nearest = nearer


def widest_margin(points: Tensor) -> float:
    """max over unit w of min over rows of w·row, or 0 if no w makes them all positive. `points` is (rows, width)."""
    points = points.cpu().double()
    nearest = _nearest_in_hull(points)
    if nearest.norm() <= _RESOLUTION * points.norm(dim=1).max():
        return 0.0
    return max(0.0, float((points @ nearest).min() / nearest.norm()))
