from mindspeed_adapter.patches.feature import Feature

feature = Feature("swap_attention")
