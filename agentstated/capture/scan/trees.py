"""A container's git checkouts, and the base that each of its paths has. All of its sessions share them."""

from collections.abc import Callable, Collection

from agentstated.archive import records
from agentstated.capture.scan.bases import NOTHING, Base, GitBase, ImageBase, Listing, ListingBase
from agentstated.git.checkout import Checkout
from agentstated.paths import parents
from agentstated.runtimes.access import Access, Activity
from agentstated.runtimes.container import Mount
from agentstated.state.ledger import Ledgers


class Trees:
    def __init__(self, access: Access, ledgers: Ledgers) -> None:
        self._access, self._fs, self._container = access, access.filesystem, access.container
        self._ledgers = ledgers
        self.mount_paths = frozenset(mount.path for mount in self._container.mounts)
        self._checkouts: dict[str, Checkout] = {}
        self._mount_bases: dict[Mount | None, Base] = {}
        self._git_bases: dict[tuple[str, Base], Base] = {}
        self._listing: Listing | None = None
        self._saved_folders = 0

    def checkout_at(self, folder: str, home: str) -> Checkout | None:
        return self._shared(Checkout.at(self._fs, folder, home))

    def checkout_around(self, folder: str, home: str) -> Checkout | None:
        return self._shared(Checkout.find(self._fs, folder, home))

    def known_checkout(self, path: str) -> Checkout | None:
        """Among those found so far: the innermost that holds the path, or one whose git folder it is."""
        holders = (self._checkouts.get(folder) for folder in parents(path))
        owners = (checkout for checkout in self._checkouts.values() if path in checkout.folders)
        return next(owners, None) or next(filter(None, holders), None)

    def git_folders(self) -> set[str]:
        return {checkout.common for checkout in self._checkouts.values()}

    def notes(self) -> list[str]:
        """What the user should know of the bases."""
        return [
            f"{top}: {base.record.note}" for (top, _), base in self._git_bases.items() if base.record.note
        ]

    def fault(self) -> str | None:
        """Why a deletion may have gone unnoticed, if one may."""
        return next(filter(None, (base.fault for base in self._mount_bases.values())), None)

    def _shared(self, found: Checkout | None) -> Checkout | None:
        """One object for each checkout, so that its index is parsed once."""
        if found is None:
            return None
        known = self._checkouts.get(found.top)
        if known is None or known.folders != found.folders:
            known = self._checkouts[found.top] = found
        return known

    def notice(self, activity: Activity) -> bool:
        """True if what git tracks or ignores may have changed."""
        stale = [
            checkout
            for checkout in self._checkouts.values()
            if activity.everything or any(map(checkout.depends_on, activity.paths))
        ]
        for checkout in stale:
            checkout.forget()
        return bool(stale)

    def base_of(self, path: str, checkout: Checkout | None, *, nested: bool = False) -> Base:
        """`nested` says that the checkout was found by walking another tree, where it may have been moved."""
        base = self._mount_base(self._container.mount_of(path))
        if checkout is None or not isinstance(base, ListingBase):
            return base
        if (key := (checkout.top, base)) not in self._git_bases:
            self._git_bases[key] = self._git_base(checkout, base, nested)
        return self._git_bases[key]

    def drop_bases(self, is_unfit: Callable[[records.Base], bool]) -> bool:
        """Do without these base commits, so that their checkouts are stored whole. True if there was one."""
        unfit = [key for key, base in self._git_bases.items() if is_unfit(base.record)]
        for top, listing in unfit:
            assert isinstance(listing, ListingBase)
            self._git_bases[top, listing] = GitBase(self._fs, self._checkouts[top], None, listing)
        return bool(unfit)

    def expect_tree(self, top: str, base: Base, skip: Collection[str]) -> None:
        self._fs.expect_tree(top, skip)
        if isinstance(base, ImageBase):
            base.expect_tree(top, skip)

    def save(self) -> None:
        """Keep the listing for a later process, to which a deletion would otherwise leave no trace."""
        if self._listing and len(self._listing) != self._saved_folders:
            self._ledgers.save_listing(self._listing)
            self._saved_folders = len(self._listing)

    def _mount_base(self, mount: Mount | None) -> Base:
        if mount not in self._mount_bases:
            self._mount_bases[mount] = self._choose(mount)
        return self._mount_bases[mount]

    def _choose(self, mount: Mount | None) -> Base:
        container = self._container
        if container.is_folder:
            return ListingBase(self._fs, "/", 0, {})
        if mount is None or mount.seeded:
            image = ImageBase(self._fs, self._access.image(), container.image_id)
            if mount is None or image.children(mount.path) or image.fault:
                return image
        if mount.type == "tmpfs":
            return NOTHING
        if self._listing is None:
            self._listing = self._ledgers.load_listing()
            self._saved_folders = len(self._listing)
        return ListingBase(self._fs, mount.path, container.created_ns, self._listing)

    def _git_base(self, checkout: Checkout, listing: ListingBase, nested: bool) -> Base:
        if reason := checkout.unsupported:
            return Base(records.Base("nothing", note=f"its git repository is kept as plain files: {reason}"))
        if self._container.is_folder:
            commit = checkout.base_commit(0) or checkout.head()
        elif nested and checkout.top not in self.mount_paths and not listing.is_folder(checkout.top):
            return NOTHING
        else:
            commit = checkout.base_commit(listing.created_ns) if self._predates(checkout) else ""
        return GitBase(self._fs, checkout, checkout.snapshot(commit), listing)

    def _predates(self, checkout: Checkout) -> bool:
        """Whether the checkout was there before the container. If not, the next container will lack it."""
        marker = f"{checkout.top.rstrip('/')}/.git"
        stats = (self._fs.stat(marker), *(self._fs.scan(marker) or {}).values())
        return any(stat and stat.changed_ns < self._container.created_ns for stat in stats)
