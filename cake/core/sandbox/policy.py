"""What a session may touch, as plain data that each backend translates."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from cake.config.options import Access, Network
from cake.config.paths import ResolvedPath, cache_dir, config_dir, data_dir, trace
from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.changes.roots import Layer
from cake.core.control_files import git_config as git
from cake.core.control_files import layout
from cake.core.control_files.copy_plan import CopyPlan, plan_copies
from cake.core.control_files.settings import SETTINGS_FILES
from cake.core.sandbox import installation
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.environment import confined_environment, without_provider_keys
from cake.core.sandbox.network.remotes.urls import without_secrets
from cake.core.sandbox.paths import inside, is_exposed, outermost, planted_link, read_small
from cake.core.sandbox.toolchains.caches import WarmCache
from cake.core.sandbox.toolchains.places import Places
from cake.core.sandbox.toolchains.registries import Registry
from cake.core.sandbox.toolchains.setup import find_user_tools, protect_venv
from cake.errors import SandboxError
from cake.store.files import private_dir, write_private

_GIT_CONTROL = (
    *("hooks", "config", "config.worktree", "commondir", "gitdir"),
    *("info/attributes", "objects/info/alternates", "remotes", "branches"),
)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Paths are real: no link lies on the way to any of them."""

    access: Access
    network: Network
    workspace: Path
    cwd: Path
    home: Path
    """The user's home, where commands see a private one."""
    home_store: Path | None
    """The folder behind the private home, or None if that is to be thrown away."""
    home_base: Path | None = None
    """What a home that is thrown away starts with, where the backend can lay it underneath."""
    home_files: Mapping[str, str]
    """Names and texts of the files that cake puts into the private home."""
    environment: Mapping[str, str]
    """Without HOME; see `environment.at_home`."""
    provider_keys: Sequence[str] = ()
    """The names of the user's variables that no setting can pass."""
    registries: Sequence[Registry] = ()
    """Those that the user's package settings hold a login for. No backend passes them in."""
    certificates: Sequence[ResolvedPath] = ()
    """The bundles that the package settings name."""
    unsigned: Sequence[str] = ()
    """Which of "commit" and "tag" the user's git signs, and the sandbox's does not."""

    writable: Sequence[Path]
    layers: Sequence[Layer]
    """Overlays that stage the writes to some of `writable`."""
    readable: Sequence[Path]
    """What the user and the session granted. It may lie inside `hidden`."""
    system: Sequence[Path]
    """The host's system folders and toolchains, which a container replaces with its own."""
    sockets: Sequence[Path]
    links: Mapping[Path, str]
    """The links that lead to all of these by their usual names."""
    hidden: Sequence[Path]
    """Secrets and cake's state, to be covered wherever a grant would show them."""
    hide: Sequence[Path] = ()
    """The part of `hidden` that `[sandbox] hide` matches."""
    emptied: Sequence[Path] = ()
    """The part of `hidden` that a toolchain reads as it starts, so that it must stay readable."""
    cleaned: Mapping[Path, bytes] = field(default_factory=dict)
    """The texts to show in place of files in `system` that hold passwords."""
    caches: Sequence[WarmCache] = ()
    pythons: Sequence[ResolvedPath] = ()
    """What the project's `.venv` folders run on."""

    control: Sequence[Path]
    """Paths in `writable` that the host would run or obey. They need not exist, or be real."""
    git_dirs: Sequence[Path]
    git_settings: Sequence[Path] = ()
    """The repository's configuration files, also where nothing is writable."""
    git_copies: CopyPlan | None = None
    """The part of `control` that commands get a version of their own of."""
    installation: Sequence[Path]
    """The parts of cake itself that lie in `writable`."""

    @cached_property
    def read_only_mounts(self) -> list[Path]:
        """What must be mounted read-only inside `writable`."""
        present = [path for path in self.control if os.path.exists(path) and not trace(path).links]
        present = [path for path in present if not inside(path, [*self.hide, *self.staged_hooks])]
        return outermost([*present, *self.installation])

    @property
    def staged_hooks(self) -> Sequence[Path]:
        return self.git_copies.staged_hooks if self.git_copies else ()

    @property
    def copy_mounts(self) -> dict[Path, Path]:
        """The folder with the copy that takes the place of each of these `read_only_mounts`."""
        return {
            path: copy
            for path, copy in (self.git_copies.copies if self.git_copies else {}).items()
            if not any(inside(secret, [path]) for secret in self.hidden)
        }

    def settings_stand_ins(self) -> dict[Path, Path]:
        """A file to mount over each of `git_settings` that holds a secret and has no copy."""
        stand_ins = {}
        for path in set(self.git_settings) - self.copy_mounts.keys():
            text = b"" if inside(path, self.hidden) or trace(path).links else read_small(path)
            if (shown := without_secrets(text)) != text:
                stand_ins[path] = _stand_in(shown)
        return stand_ins

    def toolchain_stand_ins(self) -> dict[Path, Path]:
        return {
            path: _stand_in(text)
            for path, text in self.cleaned.items()
            if inside(path, [*self.system, *self.readable]) and not inside(path, self.hidden)
        }

    def on(self, backend: str) -> "Policy":
        """Only the native backend can give git settings that it may write."""
        if backend == "native" or not (plan := self.git_copies):
            return self
        untracked = git.config_text([("branch.autosetupmerge", "false")])
        return replace(
            self,
            git_copies=plan.for_docker() if backend == "docker" else plan.without_mounts(),
            home_files={**self.home_files, ".gitconfig": self.home_files[".gitconfig"] + untracked},
        )

    @property
    def cache_store(self) -> Path | None:
        """Holds what is added to `caches`. Commands must not reach the layers themselves."""
        return self.home_store and self.home_store.with_name(f"{self.home_store.name}.caches")

    def guarded_environment(self) -> dict[str, str]:
        """`environment`, with what keeps a tool from harming what it cannot see."""
        shown = [*self.writable, *self.readable, *self.system]
        return {**self.environment, **protect_venv(self.pythons, shown, self.links, self.hide)}

    @cached_property
    def pinned(self) -> list[Path]:
        """Folders that must keep their names, or a protected path could be swapped for another."""
        above = {
            parent for path in (*self.read_only_mounts, *self.hidden) for parent in path.parents
        }
        return sorted(path for path in above if inside(path.parent, self.writable))


def _stand_in(shown: bytes) -> Path:
    folder = private_dir(cache_dir().resolve() / "git-settings")
    file = folder / hashlib.sha256(shown).hexdigest()[:24]
    if read_small(file) != shown:
        write_private(file, shown)
    return file


def writable_roots(project: Project, settings: Settings) -> list[Path]:
    """The host folders that a run can write, none inside another."""
    if settings.access == "read-only":
        return []
    return outermost(path for path in _working_paths(project, settings) if os.path.isdir(path))


def dropped_grants(project: Project, settings: Settings) -> list[Path]:
    """Grants on cake's own folders, through which a run could change its records and its walls."""
    own = [trace(folder).end for folder in (data_dir(), cache_dir(), config_dir())]
    grants = [*settings.directories, *settings.sandbox.writable, *settings.sandbox.read_only]
    ends = {path: trace(Path(os.path.abspath(os.path.expanduser(path)))).end for path in grants}
    return [
        path for path, end in ends.items() if inside(end, own) and not inside(end, [project.root])
    ]


def closed_git_folders(project: Project, settings: Settings) -> dict[Path, str]:
    """What the repository names outside and the sandbox lacks, with the setting that opens each."""
    working = _working_paths(project, settings)
    named = layout.named_git_dir(project.root)
    if os.path.isdir(named) and not inside(named, working):
        return {named: "writable"}
    granted = [route.end for route in _existing(settings.sandbox.read_only)]
    found = layout.alternates(layout.git_dirs(project.root, working)[:1], working)
    closed = [trace(path).end for path, is_shown in found.items() if not is_shown]
    return {path: "read_only" for path in closed if not inside(path, granted)}


def build_policy(
    project: Project,
    settings: Settings,
    *,
    layers: Sequence[Layer] = (),
    readable: Sequence[Path] = (),
    protected: Sequence[Path] = (),
    hide: Sequence[Path] = (),
) -> Policy:
    """`danger-full-access` has a policy only in a container."""
    home = Path.home().resolve()
    state = [trace(private_dir(folder)) for folder in (data_dir(), cache_dir())]
    state.append(trace(config_dir()))
    working = outermost(_working_paths(project, settings))
    writable = [] if settings.access == "read-only" else working
    grants = [*settings.directories, *settings.sandbox.writable]
    asked = _follow_grants(_kept(grants, project, settings), working)
    shown = _follow_grants(_kept(settings.sandbox.read_only, project, settings), working)
    shown += [route for route in _existing(readable) if not planted_link(route, working)]
    sockets = _follow_grants(settings.sandbox.sockets, working)
    system = _existing(defaults("grants")["system"])

    named = {route.end for route in (*asked, *shown)}
    secrets = [route.end for route in _existing(defaults("grants")["secrets"])]
    secrets += _root_only_files() if os.geteuid() == 0 else []
    hidden = [path for path in secrets if path not in named]
    hidden += [route.end for route in state if os.path.exists(route.end)]

    # What an attempt does outside its overlay would reach the others.
    mode_outside = "ephemeral" if settings.attempt else settings.sandbox.mode
    kept_home = state[1].end / "homes" / project.key
    home_store = private_dir(kept_home) if writable and mode_outside != "ephemeral" else None
    tools = find_user_tools(
        project,
        Places(home, working),
        system=[route.end for route in system],
        granted=list(named),
        hide=hide,
        secrets=hidden,
        home_store=home_store,
    )
    needless = [*hidden, *(route.end for route in system)]
    system += tools.toolchains
    shown += [route for route in tools.certificates if not inside(route.end, needless)]
    emptied = [path for path in tools.credentials if path not in named]
    hidden += emptied
    git_dirs = layout.git_dirs(project.root, working)
    borrowed = [trace(path) for path, ok in layout.alternates(git_dirs, working).items() if ok]
    shown += [route for route in borrowed if not inside(route.end, hidden)]
    routes = [*system, *asked, *shown, *sockets, trace(Path.home())]
    routes += [layout.way_to_git_dir(project.root)] if git_dirs else []

    host_git = git.HostGit(working)
    options = host_git.options(project.root, git_dirs)
    own = _existing(installation.own_folders())
    hooks = git.hook_paths(project.root, git_dirs, options, host_git)
    fixed = [*protected, *_cake_paths(project), config_dir().absolute(), *git.global_files()]
    fixed += _found_by_name(project, writable)
    fixed += [link for route in (*own, *state) for link in route.links]
    control = [*fixed, *hooks, *_git_paths(project, git_dirs)]
    control = _with_targets(control, project.root, writable)
    closed = [*fixed, *hidden, *hide, *(route.end for route in own)]
    _refuse_unstaged(settings, writable, layers)
    return Policy(
        access=settings.access,
        network=settings.sandbox.network,
        workspace=project.root,
        cwd=project.cwd,
        home=home,
        home_store=home_store,
        home_base=kept_home if settings.attempt and kept_home.is_dir() else None,
        home_files=defaults("environment")["home_files"]
        | tools.home_files
        | git.identity_files(options, working, signing=bool(sockets)),
        environment=confined_environment(settings, tools.variables),
        provider_keys=sorted(os.environ.keys() - without_provider_keys(os.environ, settings)),
        unsigned=[] if sockets else _signed_by_user(options),
        writable=writable,
        layers=[Layer._make(trace(path).end for path in layer) for layer in layers],
        readable=[
            path
            for path in dict.fromkeys([*working, *(route.end for route in shown)])
            if not inside(path, writable) or inside(path, hidden)
        ],
        system=outermost(route.end for route in system if not inside(route.end, hidden)),
        sockets=[route.end for route in sockets],
        links={link: text for route in routes for link, text in route.links.items()},
        hidden=outermost(hidden),
        emptied=emptied,
        cleaned={path: text for path, text in tools.cleaned.items() if path not in named},
        caches=tools.caches,
        registries=tools.registries,
        certificates=tools.certificates,
        pythons=tools.pythons,
        control=control,
        git_settings=[folder / name for folder in git_dirs for name in SETTINGS_FILES],
        git_copies=plan_copies(
            mode_outside,
            control,
            _with_targets(hooks, project.root, writable),
            _with_targets(closed, project.root, writable),
            git_dirs,
        ),
        git_dirs=[folder for folder in git_dirs if inside(folder, writable)],
        installation=outermost(route.end for route in own if inside(route.end, writable)),
    )


def _working_paths(project: Project, settings: Settings) -> list[Path]:
    if settings.access != "danger-full-access" and inside(Path.home().resolve(), [project.root]):
        raise SandboxError(
            f"the workspace {project.root} holds your home directory, so nothing of yours would "
            "be out of reach; start cake in a project's folder"
        )
    paths = [project.root, *filter(None, [layout.outside_git_dir(project.root)])]
    grants = _kept([*settings.directories, *settings.sandbox.writable], project, settings)
    # One grant can hold the link that another is named through.
    everything = paths + [route.end for route in _existing(grants)]
    return paths + [route.end for route in _follow_grants(grants, everything)]


def _signed_by_user(options: Sequence[git.Option]) -> list[str]:
    """A repository's own option is not dropped inside: there, signing fails and says so."""
    last = {option.name: option for option in options}
    return [
        kind
        for kind in ("commit", "tag")
        if (option := last.get(f"{kind}.gpgsign"))
        and not option.is_local
        and not git.is_off(option.value)
    ]


def _kept(grants: Iterable[Path], project: Project, settings: Settings) -> list[Path]:
    dropped = dropped_grants(project, settings)
    return [path for path in grants if path not in dropped]


def _refuse_unstaged(settings: Settings, writable: Sequence[Path], layers: Sequence[Layer]) -> None:
    staged = [trace(layer.lower).end for layer in layers]
    for path in writable if settings.sandbox.mode != "bind" else []:
        if not inside(path, staged) and not path.is_char_device():
            raise SandboxError(
                f"writes to {path} would not be staged, since an overlay covers only folders; "
                "grant the folder around it, or use --sandbox-mode bind"
            )


def _existing(paths: Iterable[Path | str]) -> list[ResolvedPath]:
    absolute = (os.path.abspath(os.path.expanduser(path)) for path in paths)
    return [trace(Path(path)) for path in absolute if os.path.exists(path)]


def _follow_grants(paths: Iterable[Path], writable: Sequence[Path]) -> list[ResolvedPath]:
    routes = _existing(paths)
    for route in routes:
        link = planted_link(route, writable)
        if link and not inside(link, [root for root in writable if inside(route.end, [root])]):
            raise SandboxError(
                f"a grant leads through the link {link}, which a command could have made; "
                f"if you mean {route.end}, name that path instead"
            )
    return routes


def _cake_paths(project: Project) -> list[Path]:
    folders = {project.root / ".cake", project.cwd / ".cake"}
    return [path for folder in folders for path in (folder, *_links_in(folder))]


def _git_paths(project: Project, git_dirs: list[Path]) -> list[Path]:
    dot_git = project.root / ".git"
    paths = [dot_git] if os.path.isfile(dot_git) else [dot_git / name for name in _GIT_CONTROL]
    return paths + [folder / name for folder in git_dirs for name in _GIT_CONTROL]


def _found_by_name(project: Project, writable: Sequence[Path]) -> Iterator[Path]:
    """What the user's next git or cake would find in a writable folder that is on a search path."""

    def is_writable(folder: Path | str) -> bool:
        return is_exposed(trace(Path(folder)), writable)

    for folder in filter(is_writable, {project.cwd / entry for entry in os.get_exec_path()}):
        programs = (folder / name for name in defaults("grants")["host_programs"])
        yield from (program for program in programs if not os.path.isdir(program))
    for entry in filter(is_writable, installation.import_folders()):
        yield from (Path(entry, name) for name in installation.startup_files(entry))


def _links_in(folder: Path) -> list[Path]:
    if os.path.islink(folder):
        return []
    entries = (
        Path(top, name) for top, folders, files in os.walk(folder) for name in folders + files
    )
    return [entry for entry in entries if os.path.islink(entry)]


def _with_targets(paths: list[Path], workspace: Path, writable: Sequence[Path]) -> list[Path]:
    """Each path's target and the links on the way to it, as far as a command could write them."""
    found: list[Path] = []
    for path in dict.fromkeys(paths):
        route = trace(workspace / path)
        found += route.links
        # Protecting a whole grant would leave nothing to work in.
        found += [] if route.end in writable else [route.end]
    return outermost(path for path in found if inside(path, writable))


def _root_only_files() -> list[Path]:
    """What is closed to ordinary users. Root owns it, so dropping capabilities is not enough."""
    found, folders = [], list(defaults("grants")["root_only_in"])
    for folder in filter(os.path.isdir, folders):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink():
                    continue
                if not entry.stat().st_mode & 0o004:
                    found.append(Path(entry.path))
                elif entry.is_dir():
                    folders.append(entry.path)
    return found
