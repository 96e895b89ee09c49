doc: NATTEN's square window on a grid in row-major order. At a border it shifts and keeps its size.

params:
  kernel: {default: 7, min: 1}
  height: {default: 14, min: kernel}
  width: {default: 14, min: kernel}

layout:
  - patch: {length: height * width, positions: [token.pos // width, token.pos % width]}

rules:
  - patch sees patch
    where key.pos // width >= min(query.pos // width - kernel // 2, height - kernel)
    and key.pos // width < max(query.pos // width - kernel // 2, 0) + kernel
    and key.pos % width >= min(query.pos % width - kernel // 2, width - kernel)
    and key.pos % width < max(query.pos % width - kernel // 2, 0) + kernel

checks:
  near_rows: patch never sees patch where key.pos // width >= query.pos // width + kernel
  near_columns: patch never sees patch where key.pos % width >= query.pos % width + kernel
  shifts_at_borders: patch reaches patch within 1 layer
    where query.pos == 0 and key.pos // width == kernel - 1 and key.pos % width == kernel - 1
