// The coordinate of a pixel in an array with three spatial axes, and the unraveling of a flat pixel index.
struct Coordinate {
  int batch, z, y, x;
};

INLINE Coordinate unravel_index(int pixel, Size depth, Size height, Size width) {
  int row = pixel / width;
  int plane = row / height;
  return {plane / depth, plane % depth, row % height, pixel % width};
}
