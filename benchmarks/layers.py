"""Layers of real models that no kernel's selection is fitted to."""

# N and K, with their values of M. "Over 4" is one rank's slice under tensor parallelism.
HELD_OUT: dict[tuple[int, int], tuple[int, ...]] = {
    (5120, 25600): (1, 20, 96, 330, 1500),  # Qwen3-32B, down
    (10240, 5120): (3, 40, 150, 600, 3000),  # Qwen3-32B, QKV
    (896, 4864): (2, 28, 200, 1100, 8192),  # Qwen2.5-0.5B, down
    (3584, 9472): (5, 48, 130, 700, 4500),  # Qwen2.5-7B, down, over 2
    (5376, 21504): (4, 33, 112, 450, 2000),  # Gemma-3-27B, down
    (10752, 5376): (1, 14, 72, 260, 1300),  # Gemma-3-27B, gate and up, over 4
    (20480, 2560): (7, 24, 176, 520, 2500),  # Gemma-3-4B, gate and up
    (1152, 6912): (1, 56, 300, 900, 6000),  # Gemma-3-1B, down
    (28672, 5120): (2, 17, 80, 224, 1200),  # Mistral-Nemo, gate and up
    (5120, 8192): (6, 36, 144, 800, 3500),  # Mistral-Small-24B, down, over 4
    (1792, 12288): (1, 12, 65, 400, 5000),  # Mistral-Large-2, QKV, over 8
    (5120, 2880): (1, 30, 100, 750, 4096),  # gpt-oss, QKV
    (2880, 4096): (8, 50, 192, 1000, 7000),  # gpt-oss, attention's output
    (24576, 1536): (3, 16, 120, 384, 1800),  # DeepSeek-V3, the queries' second projection
    (4608, 7168): (1, 44, 160, 640, 2700),  # DeepSeek-V3, dense gate and up, over 8
    (7168, 2304): (10, 64, 250, 1400, 8192),  # DeepSeek-V3, dense down, over 8
}
