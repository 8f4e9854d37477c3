// The producer's work on rows of queries, which Q_THREADS of its threads share.

struct QueryLoader {
  static constexpr bool WIDENS =
      QFormat::BYTES < QkFormat::BYTES; // FP8 queries, where the GEMMs have 16 bits
  QPipeline pipeline;

  static DEVICE int thread() { return threadIdx.x % Q_THREADS; }

  // Rows that are packed for GQA are no box of q unless the group divides the tile, so Q comes by cp.async.
  DEVICE void load(const Params &p, const Item &item) {
    pipeline.wait_until_empty();
    load_part<KPart::CHANNELS>(p, p.q, item, pipeline.tile());
    if (KTail::CHANNELS)
      load_part<KTail::CHANNELS>(p, p.q_rope, item, pipeline.tile() + KPart::PANELS * TILE_Q * PANEL);
    if (WIDENS)
      pipeline.full().arrive();
    else
      pipeline.full().arrive_after_copies();
    pipeline.advance();
  }

  // If a thread's rows are whole tokens apart, it finds only the first, which short items gain by.
  // Other loaders and wider heads lack the registers for that.
  template <int CHANNELS>
  static DEVICE void load_part(const Params &p, const firt_strided &q, const Item &item, u32 tile) {
    constexpr int STEP = Q_THREADS / PANEL_CHUNKS;
    int index = thread() / PANEL_CHUNKS, rows = item.rows, tokens = STEP / p.group;
    u32 to = tile + tile_offset<TILE_Q>(index, own_chunk());
    auto row = [&](int done) {
      return row_of(p, item, item.first_head, index + done).template in<const char>(q);
    };
    if (TMA_LOADER && K_PANELS <= 2 && DEPTH == 1 && tokens * p.group.value == STEP) {
      const char *from = row(0);
#pragma unroll 4
      for (int done = 0; done < TILE_Q; done += STEP, from += offset(tokens, q.token))
        load_row<CHANNELS>(to + done * PANEL, from, index + done < rows);
    } else {
#pragma unroll 1
      for (int done = 0; done < TILE_Q; done += STEP)
        load_row<CHANNELS>(to + done * PANEL, row(done), index + done < rows);
    }
  }

  template <int CHANNELS, class From = QFormat>
  static DEVICE void load_row(u32 to, const char *row, bool real) {
    if constexpr (From::BYTES == QkFormat::BYTES) {
      copy_row<TILE_Q, CHANNELS * From::BYTES, CHUNK>(to, row + own_chunk() * CHUNK, real,
                                                      cache_policy(true));
    } else {
#pragma unroll
      for (int first = 0; first < CHANNELS; first += 64) {
        int channel = first + 8 * own_chunk();
        uint2 bytes = real && channel < CHANNELS ? *reinterpret_cast<const uint2 *>(row + channel) : uint2{};
        *shared_pointer<uint4>(to + first / 64 * TILE_Q * PANEL) = widen_eight<QkFormat, From>(bytes);
      }
    }
  }

  static DEVICE void write_empty_rows(const Params &p, const Item &item) {
#pragma unroll 1
    for (int i = thread() / WARP; i < item.rows; i += Q_THREADS / WARP)
      write_empty_row(p, row_of(p, item, item.first_head, i));
  }

  static DEVICE void finish(const Params &p) {
    write_padding(p, thread() / WARP, Q_THREADS / WARP);
    commit_copies();
    wait_for_copies<0>(); // a thread must outlive its copies
  }
};
