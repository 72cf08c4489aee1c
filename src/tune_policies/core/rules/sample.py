"""A bounded sample of a long series."""

from collections.abc import Iterable

Point = tuple[float, float]


class Sample:
    """Evenly spaced points, however many are added."""

    def __init__(self, limit: int, points: Iterable[Point] = ()) -> None:
        self.points = list(points)
        self._limit, self._stride, self._count = limit, 1, 0

    def add(self, point: Point | None) -> None:
        if point is None:
            return
        if self._count % self._stride == 0:
            self.points.append(point)
        self._count += 1
        if len(self.points) > self._limit:
            self.points, self._stride = self.points[::2], self._stride * 2
