"""Improve a policy of clone.py in a world model, with no more time on the robot.

python docs/improve.py DATASET --world RUN --init cloned.pt --out improved.pt

1. A teacher is cloned from the successful episodes. It sees the world model's keypoints, and so needs far fewer
   examples than a policy that sees pixels.
2. It acts in the world model, with noise, from the first frames of the training episodes. Its successes are kept.
3. The policy learns what the teacher would do, in those imagined frames and in all the real ones, failures included.

The noise shows the policy how to recover from its own errors, as in DART (Laskey et al., arXiv 1703.09327).
"""

import math

import numpy as np
import torch
from clone import SIZE, Examples, Policy, examples_in, joined, load, make_parser, mlp, shrunk, train
from torch import Tensor, nn

import flatworld

LATENT_NOISE = 0.1  # deviations, on what the teacher trains on
TEACHER_STEPS = 3000
BATCH_SIZE = 64  # imagined episodes at once


class Teacher(Policy):
    def __init__(self, latents: Tensor, states: Tensor, actions: Tensor) -> None:
        super().__init__(0, states, actions)
        self.head = mlp(latents[0].numel() + states.shape[1], actions[0].numel())
        self.mean = nn.Buffer(latents.mean(0))
        self.std = nn.Buffer((latents - self.mean).std())
        self.state_std /= 2  # its few numbers are exact, so they count for more

    def look(self, latents: Tensor) -> Tensor:
        seen = ((latents - self.mean) / self.std).flatten(1)
        return seen + LATENT_NOISE * torch.randn_like(seen) if self.training else seen


def imagine(
    world: flatworld.WorldModel,
    teacher: Teacher,
    frames: Tensor,
    states: Tensor,
    texts: list[str],
    steps: int,
    noise: Tensor,
) -> list[Examples]:
    """The episodes that succeed from these first frames, with the teacher's plan in each frame."""
    world.reset(frames, texts, state=states if states.shape[1] else None)
    seen = []
    is_done = []
    for _ in range(math.ceil(steps / world.actions_per_latent)):
        states = states if world.state is None else world.state
        plans = teacher.plan(world.latents, states)
        seen.append((shrunk(frames), states, plans))
        actions = plans[:, : world.actions_per_latent]
        frames = world.step((actions + noise * torch.randn_like(actions)).clamp(teacher.low[0], teacher.high[0]))[:, -1]
        is_done.append(world.success > 0.5)
        if torch.stack(is_done).any(0).all():
            break
    pictures, states, plans = (torch.stack(column, 1) for column in zip(*seen))
    successes = []
    for episode, done in enumerate(torch.stack(is_done, 1)):
        if done.any():
            end = int(done.int().argmax()) + 2
            successes.append((pictures[episode, :end], states[episode, :end], plans[episode, :end]))
    return successes


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--world", required=True, help="the world model's run, which was trained on this dataset")
    parser.add_argument("--init", required=True, help="the policy to improve")
    parser.add_argument("--imagined", type=int, default=448, help="episodes to imagine")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    policy = load(args.init)
    world = flatworld.WorldModel.load(args.world)
    if "success" not in world.robot.predicts:
        parser.error(f"{args.world} does not know what a success is: run `bash run.sh label` first")
    if (len(policy.eyes), policy.low.shape[1]) != (len(world.cameras), world.action_dim):
        parser.error(f"{args.init} and {args.world} differ in their cameras or actions")

    real = []
    encoded = []
    successes = []
    for episode in flatworld.episodes(args.dataset, size=SIZE):
        frames, states, actions = examples_in(episode)
        real.append(frames)
        encoded.append((world.encode(frames), states, actions))
        if episode.success is not False:
            successes.append(encoded[-1])

    print("training the teacher", flush=True)
    latents, states, actions = joined(successes)
    teacher = Teacher(latents, states, actions)
    train(teacher, [(latents, states, actions)], TEACHER_STEPS, batch_size=128)
    teacher.eval()
    noise = (actions[:, 1] - actions[:, 0]).std(0) / math.sqrt(2)  # as much as the recorded actions have

    starts = flatworld.episodes(args.dataset, size=world.size, stride=world.actions_per_latent)
    first_frames, texts = zip(*((episode.frames[0].copy(), episode.instruction) for episode in starts))
    first_states = torch.stack([states[0] for _, states, _ in encoded])
    length = max(map(len, real))
    imagined = []
    for rows in (torch.arange(args.imagined) % len(real)).split(BATCH_SIZE):
        frames = torch.from_numpy(np.stack([first_frames[row] for row in rows]))
        instructions = [texts[row] for row in rows]
        imagined += imagine(world, teacher, frames, first_states[rows], instructions, length, noise)
    print(f"{len(imagined)} of {args.imagined} imagined episodes succeed", flush=True)
    if not imagined:
        raise SystemExit("nothing to learn from: raise --imagined, and check `policy`'s self-test")

    latents, states, _ = joined(encoded)
    train(policy, [(torch.cat(real), states, teacher.plan(latents, states)), joined(imagined)], args.steps)
    torch.save(policy.state_dict(), args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
