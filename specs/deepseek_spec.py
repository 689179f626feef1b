"""DeepSeek and Kimi-K2 layers: `--spec mindspeed_adapter.specs.deepseek_spec layer_spec`."""

from mindspeed_adapter.models.deepseek import layer_spec as layer_spec
