"""Post-training: SFT, reward modelling, PPO, DPO and chat. Read format.py, then sft.py, reward.py and ppo.py."""

from minigpt.alignment.arithmetic import calculator
from minigpt.alignment.chat import Chat, reply
from minigpt.alignment.dpo import train_dpo
from minigpt.alignment.ppo import train_ppo
from minigpt.alignment.reward import load_reward, train_reward
from minigpt.alignment.sft import train_sft

__all__ = ["Chat", "calculator", "load_reward", "reply", "train_dpo", "train_ppo", "train_reward", "train_sft"]
