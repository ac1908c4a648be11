//! A job's habits, drawn at random, and the writes that they make.

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};

pub(crate) const SECOND: u64 = 1000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Format {
    /// With or without the step inside.
    Torch {
        has_step: bool,
    },
    Safetensors,
    /// A zip or a pickle: it shows where it ends, and nothing else.
    Archive,
    Opaque,
    Json,
}

/// What the job knows of a file, and Tender does not.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Origin {
    pub(crate) training: usize,
    /// Which of the training's kinds of file it is.
    pub(crate) role: usize,
    pub(crate) save: usize,
    pub(crate) step: u64,
    pub(crate) format: Format,
    pub(crate) has_optimizer: bool,
    /// Whether every save has one.
    pub(crate) is_regular: bool,
    pub(crate) size: u64,
}

#[derive(Debug, Clone)]
pub(crate) enum Action {
    /// Creates or empties the file, and writes some of it.
    Open(String, Origin),
    Close(String),
    Delete(String),
    Step,
}

/// When one save was written, in milliseconds.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Span {
    pub(crate) began: u64,
    pub(crate) ended: u64,
    /// False while some file has yet to show that it comes only sometimes.
    pub(crate) is_as_before: bool,
}

#[derive(Debug)]
pub(crate) struct Schedule {
    /// In order, each with its time. None is after the kill.
    pub(crate) actions: Vec<(u64, Action)>,
    pub(crate) killed: u64,
    /// Whether the machine goes with the job, so that what waits is never stored.
    pub(crate) is_power_cut: bool,
    pub(crate) has_probe: bool,
    /// Set where trainings take turns, in folders whose names could as well be an actor's and a critic's.
    pub(crate) may_be_one_training: bool,
    pub(crate) keep_last: Option<usize>,
    /// By training, every save that the job would have made.
    pub(crate) saves: Vec<Vec<Span>>,
    /// The roles that every save has.
    pub(crate) regular: Vec<usize>,
}

struct Role {
    /// With `{n}` for the number of the save, and `{t}` for that of the training.
    path: String,
    format: Format,
    has_optimizer: bool,
    /// It is written in every save whose index is this much, modulo that.
    period: (usize, usize),
    /// Milliseconds before it is opened, and until it is closed.
    pause: u64,
    duration: u64,
    is_renamed: bool,
}

fn pick<T: Copy>(random: &mut SmallRng, among: &[T]) -> T {
    *among.choose(random).unwrap()
}

fn draw_format(random: &mut SmallRng) -> (&'static str, Format) {
    let torch = Format::Torch { has_step: random.random_bool(0.5) };
    let formats = [
        ("pt", torch),
        ("pt", torch),
        ("pth", torch),
        ("safetensors", Format::Safetensors),
        ("zip", Format::Archive),
        ("pkl", Format::Archive),
        ("msgpack", Format::Opaque),
        ("dat", Format::Opaque),
    ];
    pick(random, &formats)
}

fn draw_roles(random: &mut SmallRng) -> Vec<Role> {
    const SPLITS: [&[&str]; 9] = [
        &["ckpt"],
        &["agent"],
        &["model", "optimizer"],
        &["weights", "adam", "sampler"],
        &["policy", "replay_buffer", "normalizer"],
        &["generator", "discriminator"],
        &["actor/state", "critic/state"],
        &["stage0", "stage1", "stage2"],
        &["zork", "blip"],
    ];
    const PLACES: [&str; 9] = [
        "{r}",
        "saved/{r}",
        "{r}_step{n}",
        "epoch.{n}.{r}",
        "{r}_{n}",
        "step_{n}/{r}",
        "checkpoints/00{n}/{r}",
        "last.ckpt/{r}",
        "save-{n}-x/{r}",
    ];
    let (names, place) = (pick(random, &SPLITS), pick(random, &PLACES));
    let (shared, is_mixed) = (draw_format(random), random.random_bool(0.3));
    let pauses: &[u64] =
        pick(random, &[&[5][..], &[5, 20, 350], &[5, 350, 3 * SECOND, 20 * SECOND]]);
    let mut roles = Vec::new();
    for name in names {
        let place = if is_mixed && random.random_bool(0.5) { pick(random, &PLACES) } else { place };
        let (folder, name) = name.split_at(name.find('/').map_or(0, |at| at + 1));
        let has_optimizer = ["ckpt", "optimizer", "adam", "state", "generator"].contains(&name);
        let format = if is_mixed { draw_format(random) } else { shared };
        roles.push((
            format!("{folder}{}", place.replace("{r}", name)),
            format,
            has_optimizer,
            (0, 1),
        ));
    }
    if random.random_bool(0.2) {
        roles.shuffle(random);
    }
    if random.random_bool(0.25) {
        let note = pick(random, &["trainer_state", "meta_{n}"]).into();
        roles.push((note, ("json", Format::Json), false, (0, 1)));
    }
    if random.random_bool(0.3) {
        let (name, every) =
            (pick(random, &["best", "model_best", "average"]), random.random_range(2..4));
        let at = pick(random, &[0, roles.len()]);
        let period = (random.random_range(0..every), every);
        roles.insert(at, (name.into(), draw_format(random), false, period));
    }
    let role =
        |(path, (extension, format), has_optimizer, period): (String, (&str, Format), _, _)| Role {
            path: format!("{path}.{extension}"),
            format,
            has_optimizer,
            period,
            pause: if format == Format::Json { 5 } else { pick(random, pauses) },
            duration: if format == Format::Json {
                1
            } else {
                pick(random, &[5, 5, 40, 400, 4 * SECOND])
            },
            is_renamed: random.random_bool(0.2),
        };
    roles.into_iter().map(role).collect()
}

pub(crate) fn draw(random: &mut SmallRng) -> Schedule {
    const ALONE: [&str; 3] = ["", "", "v0-20260301-100000/"];
    const SWEEPS: [&str; 5] =
        ["seed_{t}/", "2026-03-01/10-00-00/{t}/", "lr0.0{t}/", "trial{t}/", "{s}/"];
    let roles = draw_roles(random);
    let trainings = pick(random, &[1, 1, 1, 2, 3]);
    let root = if trainings == 1 { pick(random, &ALONE) } else { pick(random, &SWEEPS) };
    let (count, stride) = (random.random_range(2..8), pick(random, &[1, 50, 1000]));
    let mut order = Vec::from_iter(
        (0..trainings).flat_map(|training| (0..count).map(move |save| (training, save))),
    );
    let is_interleaved = random.random_bool(0.3);
    if is_interleaved {
        order.sort_by_key(|&(training, save)| (save, training));
    }
    let (rest, rotation) =
        (pick(random, &[10, 2 * SECOND, 40 * SECOND, 40 * SECOND]), pick(random, &[0, 0, 1, 2]));
    let (mut actions, mut saves, mut now) =
        (Vec::new(), vec![Vec::<Span>::new(); trainings], SECOND);
    for (training, save) in order {
        let step_of = |save: usize| (save as u64 + 1) * stride;
        let path_of = |role: &Role, save| {
            let number = format!("{:04}", step_of(save));
            format!("{root}{}", role.path)
                .replace("{n}", &number)
                .replace("{t}", &training.to_string())
                .replace("{s}", ["small", "base", "large"][training])
        };
        // The probe notes a step at most a few times a second.
        for pause in [1, 300, 1500, rest - 1].into_iter().filter(|pause| *pause < rest) {
            actions.push((now + pause, Action::Step));
        }
        now += rest;
        let (mut began, mut is_as_before) = (None, true);
        for (at, role) in roles.iter().enumerate() {
            is_as_before &= !role.path.starts_with("average")
                || save > role.period.0 + role.period.1 && rest > SECOND;
            if save % role.period.1 != role.period.0 {
                continue;
            }
            now += if began.is_some() { role.pause } else { 0 };
            began.get_or_insert(now);
            let origin = Origin {
                training,
                role: at,
                save,
                step: step_of(save),
                format: role.format,
                has_optimizer: role.has_optimizer,
                is_regular: role.period.1 == 1,
                size: if role.format == Format::Json {
                    100
                } else {
                    random.random_range(99_000..100_000)
                },
            };
            let opened = if role.is_renamed { now + role.duration } else { now };
            now += role.duration;
            actions.extend([
                (opened, Action::Open(path_of(role, save), origin)),
                (now, Action::Close(path_of(role, save))),
            ]);
        }
        saves[training].push(Span { began: began.unwrap(), ended: now, is_as_before });
        for role in roles
            .iter()
            .filter(|role| role.path.contains("{n}") && rotation > 0 && save >= rotation)
        {
            actions.push((now + 2, Action::Delete(path_of(role, save - rotation))));
        }
        now += 2;
    }
    let writes =
        actions.iter().filter(|(_, action)| matches!(action, Action::Open(..) | Action::Close(_)));
    let (time, _) = *Vec::from_iter(writes).choose(random).unwrap();
    let killed = time + pick(random, &[0, 2, 200, 2 * SECOND, 15 * SECOND]);
    actions.retain(|(time, _)| *time <= killed);
    Schedule {
        actions,
        killed,
        is_power_cut: random.random_bool(0.5),
        may_be_one_training: is_interleaved && root == "{s}/",
        has_probe: random.random_bool(0.5),
        keep_last: pick(random, &[None, Some(1), Some(1), Some(2)]),
        saves,
        regular: (0..roles.len()).filter(|at| roles[*at].period.1 == 1).collect(),
    }
}
