#include "cli/flags.h"

namespace kiln::cli {

void declare_device(Command& command, ComputeSettings& settings) {
  command.section(kDeviceSection);
  command.settings(
      table_of(settings),
      {{"--device", "auto takes a GPU if there is one"},
       {"--precision",
        "auto is bf16 on a GPU and fp32 on the CPU. fp8 is bf16 with FP8 for training's matmuls"},
       {"--kernel", "OP=VARIANT[:BLOCK]: run an op with that variant"},
       {"--tuning", "Follow the matmul choices in a run's tuning.txt"},
       {"--no-cudnn", "Use only kiln's own attention kernels"},
       {"--one-stream", "Keep weight gradients on the main stream"}});
}

void declare_compute(Command& command, ComputeSettings& settings, bool& json) {
  declare_device(command, settings);
  declare_json(command, json);
}

void declare_json(Command& command, bool& json) {
  command.section("Output");
  command.toggle("--json", json, "Print the result as JSON");
}

void declare_model_and_data(Command& command, TrainSettings& settings) {
  command.section(kDataSection);
  command.settings(table_of(settings), {{"--model", kModelHelp}, {"--data", kDataHelp}});
}

void declare_step(Command& command, TrainSettings& settings) {
  const SettingsTable table = table_of(settings);
  command.section("One step");
  command.settings(
      table,
      {{"--batch", "Rows in a micro-batch, or auto for the most that fit"},
       {"--seq", "Tokens in a row. Default: the model's context, up to 1024, or 2048 for chats"},
       {"--tokens-per-step",
        "Accumulate micro-batches up to this many tokens. Default: one on each rank"},
       {"--dropout", "On embeddings, attention and residual branches"},
       {"--recompute", "Trade time for memory; the result stays the same"},
       {"--seed", "For weights, data order, dropout and rounding"}});
  command.section("LoRA");
  command.settings(
      table,
      {{"--lora", "Train adapters of this rank, and leave the model's weights frozen"},
       {"--lora-alpha", "The update is scaled by alpha / rank. Default: so that the scale is 2"},
       {"--lora-targets", "The matrices that get an adapter, such as q_proj v_proj. Default: all"},
       {"--lora-dropout", "On the adapters' inputs. Default: 0"},
       {"--rslora", "Scale the update by alpha / √rank"},
       {"--train-embeddings", "With --lora, also train the token embedding and the head in full"},
       {"--quantize", "With --lora, keep the frozen matrices in 4 bits. Default: none"}});
  command.section(kOptimizerSection);
  command.settings(
      table, {{"--optimizer", "muon is Muon for the blocks' matrices, and AdamW for the rest"},
              {"--optimizer-state",
               "bf16 keeps no master weights, and halves a parameter's memory. Default: fp32"},
              {"--muon-momentum", "Muon's decay of the mean"}});
}

}  // namespace kiln::cli
