"""The shapes of well-known tokens. Each begins with a literal, and matches a bounded stretch after it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from agentstated import regex
from agentstated.redact.literals import Literals
from agentstated.redact.randomness import is_placeholder, is_random

#: A torn secret is masked once this many of its bytes, or half of them, are there.
TORN_LENGTH = 12
#: No shape covers more than this.
LONGEST = 16 * 1024

_PEM_HEADERS = (b"PRIVATE KEY-----", b"PRIVATE KEY BLOCK-----")

_ALNUM = rb"[A-Za-z0-9]"
_URL_SAFE = rb"[\w-]"
_HEX = rb"[0-9a-fA-F]"
_DOTTED = rb"(?:[\w-]|\.(?=\w))"
_BASE64 = rb"[\w+/=-]"
_WORD_END = rb"(?![A-Za-z0-9]|\*{4})"
# The start of a word, escapes such as \n included. This keeps short prefixes from matching inside base64.
# A mask does not end a word, or masking twice would find more than masking once.
_WORD_START = rb"(?:(?<![\w+/-])(?<!\*{4})|(?<=\\[nrt])|(?<=://)|(?<=\\u00[0-9a-f]{2})|(?<=[0-9\[]m))"
_BASE64_START = _WORD_START.replace(rb"|(?<=[0-9\[]m)", b"")


@dataclass(frozen=True, slots=True)
class Shape:
    name: str
    prefixes: bytes
    body: bytes
    shortest: int
    longest: int = 512
    before: bytes = b""
    after: bytes = b""
    # The token's start, for those whose literal lies further in.
    lead: bytes = b""
    # An identifier could start the same way, so the body has to look generated.
    random: bool = False


# These are followed by 20 or more generated characters.
_PREFIXES = {
    "adobe-secret": b"p8e-",
    "aikido-token": b"AIK_CI_ AIK_SECRET_",
    "apify-token": b"apify_api_",
    "astra-token": b"AstraCS:",
    "bitbucket-token": b"BBDC- ATBB",
    "buildkite-token": b"bkaa_ bkaj_",
    "canva-secret": b"cnvca",
    "cartesia-key": b"sk_car_",
    "cerebras-key": b"csk-",
    "clojars-token": b"CLOJARS_",
    "cloudflare-token": b"cfut_ cfat_ cfk_",
    "cloudsmith-key": b"csa_",
    "cockroach-key": b"CCDB1_",
    "contentful-token": b"CFPAT-",
    "deno-token": b"ddp_ ddo_",
    "devin-key": b"apk_user_",
    "docker-token": b"dckr_oat_ SWMTKN-1- SWMKEY-1-",
    "dropbox-token": b"sl.u.",
    "elastic-key": b"essu_",
    "google-key": b"AQ.Ab8RN6",
    "grafana-token": b"eyJrIjoi",
    "huggingface-token": b"api_org_",
    "langfuse-key": b"sk-lf-",
    "llama-cloud-key": b"llx-",
    "mailersend-token": b"mlsn.",
    "mongodb-secret": b"mdb_sa_sk_",
    "neon-key": b"napi_",
    "nylas-key": b"nyk_",
    "onesignal-key": b"os_v2_app_ os_v2_org_",
    "openshift-token": b"sha256~",
    "packagist-token": b"packagist_",
    "paddle-key": b"pdl_live_apikey_",
    "pinterest-token": b"pina_",
    "polar-token": b"polar_at_ polar_oat_ polar_pat_",
    "posthog-key": b"phx_",
    "postman-key": b"PMAT-",
    "prefect-key": b"pnu_ pnb_",
    "readme-key": b"rdme_",
    "render-key": b"rnd_",
    "runpod-key": b"rpa_",
    "shippo-token": b"shippo_live_",
    "slack-token": b"xoxd- xoxc- xoxe.xoxp-",
    "sourcegraph-token": b"sgp_",
    "together-key": b"tgp_v1_",
    "typeform-token": b"tfp_",
    "unkey-key": b"unkey_",
    "vault-token": b"hvb.",
    "vercel-token": b"vcp_ vci_ vca_ vcr_ vck_",
    "wakatime-key": b"waka_",
    "wandb-key": b"wandb_v1_",
    "xendit-key": b"xnd_production_",
}

_SHAPES = (
    Shape("anthropic-key", b"sk-ant-", _URL_SAFE, 20),
    Shape("openai-key", b"sk-proj- sk-svcacct- sk-admin-", _URL_SAFE, 32, before=_WORD_START),
    Shape("openai-key", b"sk-", _ALNUM, 32, before=_WORD_START),
    Shape("openrouter-key", b"sk-or-v1-", _ALNUM, 32),
    Shape("github-token", b"ghp_ gho_ ghu_ ghs_ ghr_", _ALNUM, 30),
    Shape("github-token", b"github_pat_", rb"\w", 36),
    Shape("gitlab-token", b"glpat- glrt- gldt- glptt- glcbt-", _DOTTED, 20),
    Shape("aws-key-id", b"AKIA ASIA", rb"[A-Z0-9]", 16, 16, _BASE64_START, _WORD_END),
    Shape("slack-token", b"xoxb- xoxp- xoxa- xoxr- xoxs- xoxe- xapp-", _URL_SAFE, 20),
    Shape("google-key", b"AIza", _URL_SAFE, 35, 64, _BASE64_START),
    Shape("google-token", b"ya29. GOCSPX-", _DOTTED, 24, 2048, _WORD_START),
    Shape("npm-token", b"npm_", _ALNUM, 36, before=_WORD_START),
    Shape("pypi-token", b"pypi-AgE", _URL_SAFE, 40, 1024),
    Shape("stripe-key", b"sk_live_ rk_live_ sk_test_ rk_test_ whsec_", _ALNUM, 20, before=_WORD_START),
    Shape("huggingface-token", b"hf_", _ALNUM, 34, before=_WORD_START),
    Shape("docker-token", b"dckr_pat_", _URL_SAFE, 24),
    Shape("vault-token", b"hvs.", _URL_SAFE, 24, before=_WORD_START),
    Shape("age-key", b"AGE-SECRET-KEY-1", _ALNUM, 50),
    Shape("jwt", b"eyJhbGciOi eyJ0eXAiOi eyJraWQiOi", _DOTTED, 40, 8192, _BASE64_START),
    Shape("1password-token", b"ops_eyJ", _BASE64, 40, 2048),
    Shape("alibaba-key-id", b"LTAI", _ALNUM, 16, 20, _BASE64_START, _WORD_END),
    Shape("atlassian-token", b"ATATT3 ATCTT3", _BASE64, 60),
    Shape("aws-bedrock-key", b"ABSKQmVkcm9j", _BASE64, 40),
    Shape("azure-secret", b"Q~", rb"[\w.~-]", 31, 34, lead=rb"[\w.~-]{3}[0-9]"),
    Shape("brevo-key", b"xkeysib- xsmtpsib-", _URL_SAFE, 40),
    Shape("buildkite-token", b"bkua_ bkct_", _ALNUM, 36),
    Shape("circleci-token", b"CCIPAT_ CCIPRJ_", rb"\w", 40),
    Shape("databricks-token", b"dapi", _HEX, 32, 32, _BASE64_START),
    Shape("digitalocean-token", b"dop_v1_ doo_v1_ dor_v1_", _HEX, 40),
    Shape("discord-webhook", b"discord.com/api/webhooks/ discordapp.com/api/webhooks/", rb"[\w/-]", 70),
    Shape("doppler-token", b"dp.pt. dp.st. dp.sa. dp.ct.", _DOTTED, 40, before=_WORD_START),
    Shape("dynatrace-token", b"dt0c01.", _DOTTED, 80),
    Shape("figma-token", b"figd_", _URL_SAFE, 36),
    Shape("fly-token", b"fo1_ fm2_", _BASE64, 40, 2048, _WORD_START),
    Shape("google-token", b"1//0", _URL_SAFE, 40, before=_BASE64_START),
    Shape("grafana-token", b"glsa_ glc_", _BASE64, 32, before=_WORD_START),
    Shape("groq-key", b"gsk_", _ALNUM, 40, before=_WORD_START),
    Shape("heroku-key", b"HRKU-", _URL_SAFE, 32),
    Shape("hubspot-token", b"pat-na1- pat-eu1-", _URL_SAFE, 32),
    Shape("jfrog-token", b"AKCp cmVmdGtu", _ALNUM, 50, before=_BASE64_START),
    Shape("langsmith-key", b"lsv2_pt_ lsv2_sk_", rb"\w", 32),
    Shape("linear-key", b"lin_api_ lin_oauth_", _ALNUM, 32),
    Shape("mailchimp-key", b"-us", rb"[0-9]", 1, 2, after=_WORD_END, lead=rb"(?<![0-9a-f])[0-9a-f]{32}"),
    Shape("mailgun-key", b"key-", rb"[0-9a-z]", 32, 32, _WORD_START, _WORD_END),
    Shape("mapbox-token", b"sk.eyJ", _DOTTED, 40, before=_WORD_START),
    Shape("netlify-token", b"nfp_", _ALNUM, 32, before=_WORD_START),
    Shape("new-relic-key", b"NRAK- NRII-", _URL_SAFE, 24),
    Shape("notion-token", b"ntn_ secret_", _ALNUM, 43, before=_WORD_START),
    Shape("nuget-key", b"oy2", rb"[0-9a-z]", 43, 43, _BASE64_START, _WORD_END),
    Shape("nvidia-key", b"nvapi-", _URL_SAFE, 48),
    Shape("perplexity-key", b"pplx-", _ALNUM, 40),
    Shape("pinecone-key", b"pcsk_", rb"\w", 40),
    Shape("planetscale-token", b"pscale_tkn_ pscale_pw_ pscale_oauth_", _DOTTED, 32),
    Shape("postman-key", b"PMAK-", _URL_SAFE, 48),
    Shape("pulumi-token", b"pul-", _HEX, 40, before=_WORD_START),
    Shape("replicate-token", b"r8_", _ALNUM, 37, before=_WORD_START),
    Shape("rubygems-key", b"rubygems_", _HEX, 48),
    Shape("sendgrid-key", b"SG.", rb"[\w.-]", 66, 66, before=_WORD_START),
    Shape("sentry-token", b"sntrys_ sntryu_", _BASE64, 40),
    Shape("shopify-token", b"shpat_ shpss_ shpca_ shppa_", _HEX, 32),
    Shape("slack-webhook", b"hooks.slack.com/services/", rb"[A-Za-z0-9/]", 40),
    Shape("sonar-token", b"sqp_ squ_ sqa_", _HEX, 40, before=_WORD_START),
    Shape("square-token", b"sq0atp- sq0csp-", _URL_SAFE, 22),
    Shape("supabase-key", b"sbp_ sb_secret_", _URL_SAFE, 30, before=_WORD_START),
    Shape("tailscale-key", b"tskey-", _URL_SAFE, 30),
    Shape("tavily-key", b"tvly-", _URL_SAFE, 30),
    Shape("telegram-token", b":AA", _URL_SAFE, 32, 33, lead=rb"[0-9]{8,10}"),
    Shape("terraform-token", b".atlasv1.", _URL_SAFE, 50, lead=rb"[A-Za-z0-9]{14}"),
    Shape("twilio-key", b" ".join(b"SK%x" % n for n in range(16)), _HEX, 31, 31, _BASE64_START, _WORD_END),
    Shape("xai-key", b"xai-", _ALNUM, 60, before=_WORD_START),
    *(
        Shape(name, starts, _BASE64, 20, before=_BASE64_START, random=True)
        for name, starts in _PREFIXES.items()
    ),
)
_BY_PREFIX = {prefix: shape for shape in _SHAPES for prefix in shape.prefixes.split()}

#: Where one of these occurs, `spans` is worth a call.
ANCHORS = (*_BY_PREFIX, *_PEM_HEADERS)

# What is looked for in working files too. With up to 64 prefixes, the search is vectorised.
_IN_FILES = (
    b"sk-ant- sk-proj- sk-svcacct- sk-admin- sk-or-v1- ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- xoxb- "
    b"xoxp- xapp- hooks.slack.com/services/ "
    b"AIza GOCSPX- npm_ pypi-AgE sk_live_ rk_live_ whsec_ hf_ dckr_pat_ "
    b"hvs. AGE-SECRET-KEY-1 ATATT3 dop_v1_ gsk_ xai- pplx- lin_api_ SG. shpat_ sntrys_ sb_secret_ tskey-"
)
LONGEST_IN_FILES = 1100
_JUDGED = 64

NAMES = frozenset({"private-key", *(shape.name for shape in _SHAPES)})

_PEM_PIECE = regex.lazy(rb"(-----)|((?:[A-Za-z0-9+/=]++|\\/)++)|\\++(?:u[0-9a-fA-F]{4}|[^/])?")
_PEM_END = regex.lazy(rb"(?:\\{1,4}[nrt]|[^A-Za-z-]){0,24}-----END")
_PEM_LINE = 40
_PEM_GAP = 128
_LONGEST_LEAD = 32


def spans(anchor: bytes, data: bytes, start: int) -> Iterator[tuple[int, int, str]]:
    """What to mask, given that `anchor` lies at `start` in one case or another."""
    if not data.startswith(anchor, start):
        return
    if anchor in _PEM_HEADERS:
        yield from _key_lines(data, start + len(anchor))
    elif token := _pattern(anchor).match(data, start):
        shape = _BY_PREFIX[anchor]
        if token[0].endswith(b"EXAMPLE"):
            return
        if shape.random and not is_random(token[0][len(anchor) :][:_JUDGED], sure=True):
            return
        if not shape.lead:
            yield start, token.end(), shape.name
        elif lead := re.compile(shape.lead + rb"\Z").search(data, max(0, start - _LONGEST_LEAD), start):
            yield lead.start(), token.end(), shape.name


def in_files(data: bytes) -> Iterator[tuple[int, int, str]]:
    """Only whole tokens that look generated: a false alarm damages a file for a host without the key."""
    for start, prefix in _file_prefixes().find(data):
        for _, end, name in spans(prefix, data, start):
            body = data[start + len(prefix) : end]
            if len(body) >= _BY_PREFIX[prefix].shortest and is_random(body) and not is_placeholder(body):
                yield start, end, name


@cache
def _file_prefixes() -> Literals:
    return Literals(_IN_FILES.split())


@cache
def _pattern(prefix: bytes) -> re.Pattern[bytes]:
    shape = _BY_PREFIX[prefix]
    torn = max(1, min(TORN_LENGTH, (len(prefix) + shape.shortest) // 2) - len(prefix))
    whole = b"%s{%d,%d}+%s" % (shape.body, shape.shortest, shape.longest, shape.after)
    cut = rb"(?!(?<=ant-)[a-z]+[0-9]*-?\Z)%s{%d,%d}+\Z" % (shape.body, torn, shape.shortest)
    return re.compile(b"%s%s(?:%s|%s)" % (shape.before, re.escape(prefix), whole, cut))


def _key_lines(data: bytes, body: int) -> Iterator[tuple[int, int, str]]:
    """The base64 lines after a PEM header. Line numbers, quotes or escaped newlines may lie between them."""
    last = body
    for piece in _PEM_PIECE.finditer(data, body, body + LONGEST - len(_PEM_HEADERS[1])):
        start, end = piece.span()
        if piece[1] or start - last > _PEM_GAP:
            return
        torn = end == len(data) and (last > body or end - start >= TORN_LENGTH)
        if piece[2] and (
            end - start >= _PEM_LINE or torn or (last > body and _is_last_line(data, start, end))
        ):
            last = end
            yield start, end, "private-key"


def _is_last_line(data: bytes, start: int, end: int) -> bool:
    is_line_number = data[start:end].isdigit()
    return not is_line_number and bool(_PEM_END.match(data, end))


@cache
def public_prefix() -> re.Pattern[bytes]:
    """Matches the start that a secret shares with all others of its kind."""
    return re.compile(
        rb"[a-z][a-z0-9+.-]{0,30}:\\?/\\?/[^/@]*+(?:/|\Z)"
        rb"|-----BEGIN [A-Z ]++-----(?:\\+[rn]|\s)*+|sk-ant-[a-z]+[0-9]+-|"
        + b"|".join(map(re.escape, _BY_PREFIX))
    )
