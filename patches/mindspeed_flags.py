from mindspeed_adapter.patches.feature import Feature

feature = Feature("mindspeed_flags")
