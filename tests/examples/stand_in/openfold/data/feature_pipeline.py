import torch

from openfold.data import input_pipeline, input_pipeline_multimer


class FeaturePipeline:
    def __init__(self, config):
        self.config, self.cycles_built = config, 0

    def process_features(self, raw_features, mode="train", is_multimer=False):
        """As in OpenFold, `use_clamped_fape` has all cycles even if the count leaves some out."""
        tensors = {name: torch.tensor(value) for name, value in raw_features.items()}
        most = self.config.common.max_recycling_iters

        def build(_):
            self.cycles_built += 1
            return tensors | {"bert_mask": torch.rand(tensors["msa"].shape)}

        pipeline = input_pipeline_multimer if is_multimer else input_pipeline
        count = int(tensors.get("no_recycling_iters", most))
        features = pipeline.map_fn(build, torch.arange(count + 1))
        truth = {"gt_features": {"aatype": tensors["aatype"]}} if is_multimer else {}
        return features | truth | {"use_clamped_fape": torch.ones(most + 1)}
