// Copies a tensor from one layout to another. Each work item writes one element, or padding.

#define CHANNELS_FIRST 0
#define CHANNELS_LAST 1
#define PACKED 2

KERNEL relayout(i64 first_group, BUFFER(source), BUFFER(target), i64 source_order,
                i64 target_order, i64 count, i64 batch, i64 channels, i64 area, i64 width) {
  i64 to = (first_group + GROUP) * GROUP_SIZE + ITEM;
  if (to >= count) return;

  i64 n, c, s;
  if (target_order == CHANNELS_FIRST) {
    s = to % area, c = to / area % channels, n = to / area / channels;
  } else if (target_order == CHANNELS_LAST) {
    c = to % channels, s = to / channels % area, n = to / channels / area;
  } else {
    s = to / 4 % area, n = to / 4 / area % batch, c = to / 4 / area / batch * 4 + to % 4;
  }

  i64 from = source_order == CHANNELS_FIRST  ? (n * channels + c) * area + s
             : source_order == CHANNELS_LAST ? (n * area + s) * channels + c
                                             : ((c / 4 * batch + n) * area + s) * 4 + c % 4;

#define MOVE(type) AT(type, target)[to] = c < channels ? AT(type, source)[from] : 0
  if (width == 1) MOVE(u8);
  if (width == 2) MOVE(u16);
  if (width == 4) MOVE(u32);
  if (width == 8) MOVE(u64);
}
